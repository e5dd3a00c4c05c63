"""Real kernels with planted bugs, under the checking mode and under compute-sanitizer."""

import shutil

import pytest

from bridges._cli.bench import bugs, peers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", bugs.BUGS)
def test_the_checking_mode_finds_it(name):
    assert bugs.trial(name, bugs.OURS, [])[0] == "yes"


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("name", "tool"),
    [("A write one past the end", "memcheck"), ("A read of unset memory", "initcheck")],
)
def test_a_plain_install_hides_nothing_from_compute_sanitizer(name, tool):
    assert bugs.trial(name, peers.PLAIN, ["compute-sanitizer", "--tool", tool])[0] == "yes"
