"""SIGTERM, which is how every deployment stops a server."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopgrid_otel import verify
from tests.gateway.rig import client, eventually
from tests.support import ROOT, python, records


@pytest.mark.parametrize("is_mid_run", [False, True])
def test_uvicorns_orderly_stop_ends_the_chain(is_mid_run):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}/refund", listener.fileno()
        command = ["-m", "uvicorn", "--fd", str(number), "tests.faults.served_app:app"]
        with subprocess.Popen([sys.executable, *command], cwd=ROOT, pass_fds=[number]) as server:
            try:
                client.get(url).raise_for_status()
                if is_mid_run:
                    pool.submit(client.get, url, params={"seconds": 1})
                    assert eventually(lambda: len(records("tool_requested")) == 2)
            finally:
                server.terminate()

    assert [end["status"] for end in records("run_ended")] == ["completed"] * (1 + is_mid_run)
    assert len(records("chain_ended")) == 1
    assert verify().verdict == "valid"


UNHANDLED = """
import asyncio, signal
from loopgrid_otel import LoopGridADKPlugin
from tests.support import Shop

asyncio.run(Shop(LoopGridADKPlugin()).run())
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_that_the_host_does_not_handle_still_kills():
    assert python("-c", UNHANDLED).returncode == -signal.SIGTERM
    assert verify().verdict == "incomplete"
