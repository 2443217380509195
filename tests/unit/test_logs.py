"""What the service's log shows."""

from support import python


def test_a_users_text_forges_no_line_and_a_kernels_last_output_is_left_out():
    code = """
        from raykernels import logs
        logs.to_stderr()
        logs.log.info("Ended: %s", "stopped\\n2026-01-01 INFO forged; its last words were 'token=secret'")
    """
    [line] = python(code).stderr.splitlines()
    assert line.endswith("Ended: stopped\\n2026-01-01 INFO forged")
