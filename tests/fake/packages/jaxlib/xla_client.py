import tests.fake


def make_c_api_client(plugin_name, options=None, distributed_client=None):
    """The backend here is just its options."""
    driver = tests.fake.activate()
    driver.cuInit(0)
    if options["allocator"] == "cuda_async":
        driver.thresholds[1] = 0
    return options
