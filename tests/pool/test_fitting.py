"""A program that fits on the card without us fits with us, with no call of `trim()`."""

import pytest

from tests.support import FAKE, script

pytestmark = pytest.mark.alone
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_random_program_that_fits_without_us_fits_with_us(is_busy):
    seeds, ballast = (range(60), 0) if FAKE else (range(5), 0.6)
    script(
        f"""
        from tests.fitting import play, random_program, steps_that_must_fit
        played = 0
        for seed in {seeds}:
            steps = random_program(seed + 1000 * {is_busy})
            steps = steps_that_must_fit(steps, play(steps, False, {ballast}, {is_busy}))
            done = len(play(steps, True, {ballast}, {is_busy}))
            assert done == len(steps), (seed, steps[: done + 1])
            played += done
        assert played > 3 * len({seeds})
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # Otherwise next to nothing would fit without us.
        **QUIET,
    )


def test_any_library_can_take_60_percent_of_the_card_after_any_other():
    script(
        """
        import itertools
        from tests.fitting import FIVE, in_turn, play
        # JAX and PyTorch cannot ask us. Without us too, the first of these keeps what it has freed.
        cannot_fit = {("torch", "jax"), ("cupy", "jax"), ("jax", "torch")}
        pairs = set(itertools.permutations(FIVE, 2)) - cannot_fit
        for first in FIVE:
            for libraries in [[first, then] for then in FIVE if (first, then) in pairs]:
                steps = in_turn(libraries, 12)
                assert len(play(steps, True)) == len(steps), libraries
        steps = in_turn(["torch", "cupy", "numba", "jax", "cupy", "torch", "rmm", "jax"], 12)
        assert len(play(steps, True)) == len(steps)
        """,
        **QUIET,
    )


def test_an_array_does_not_pin_the_slab_of_a_dropped_tensor():
    script(
        """
        from tests.fitting import play
        for units in (2, 5):
            steps = [["torch", 12], 0, ["cupy", units], ["torch", 15]]
            assert len(play(steps, True)) == len(play(steps, True, is_busy=True)) == len(steps)
        """,
        **QUIET,
    )
