import signal

from tests.checkpoint.mock_hub import REPO
from tests.cli.harness import GREEDY_FLAGS, PATIENCE, loadstone, reply, user


def test_a_log_gets_one_line_for_a_download_and_none_for_a_cached_model(hub, llm):
    first, second = (loadstone("run", REPO, "Hi", *GREEDY_FLAGS, env=hub.env) for _ in range(2))
    assert first.stdout == second.stdout == reply(llm, [user("Hi")]) + "\n"
    assert first.stderr.count("Downloading") == 1
    assert "\r" not in first.stderr
    assert "Downloading" not in second.stderr


def test_ctrl_c_ends_a_download(hub, start):
    hub.stalls = True
    process = start("run", REPO, "Hi", env=hub.env)
    assert hub.stalled.wait(PATIENCE)
    process.send_signal(signal.SIGINT)
    answer, notes = process.communicate(timeout=PATIENCE)
    assert (process.returncode, answer) == (130, b"")
    assert b"Traceback" not in notes
