"""R, by IRkernel."""

import pytest
from jupyter_client.kernelspec import find_kernel_specs

import raykernels


@pytest.mark.skipif("ir" not in find_kernel_specs(), reason="this needs IRkernel (Debian's r-cran-irkernel)")
def test_r_runs_is_interrupted_restarts_and_says_that_it_cannot_be_saved(start):
    kernel = start(kernel_name="ir", env={"WHO": "R"})
    assert kernel.execute('x <- 6 * 7; cat(Sys.getenv("WHO"), x)', timeout=60).stdout == "R 42"
    assert kernel.execute('stop("wrong")', timeout=60).error.evalue.endswith("wrong\n")
    sleep = 'cat("sleeping\\n"); flush.console(); Sys.sleep(600); x <- 0'
    kernel.execute(sleep, timeout=60, on_output=lambda output: "text" in output and kernel.interrupt())
    with pytest.raises(raykernels.StateLoss, match=r"cannot (be )?save"):
        kernel.hibernate()
    assert kernel.execute("cat(x)", timeout=60).stdout == "42"
    kernel.restart()
    assert kernel.execute('cat(exists("x"))', timeout=60).stdout == "FALSE"
