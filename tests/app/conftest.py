import threading

import pynvml
import pytest

from support.simulated import SearchableHub
from weightsmith import hardware
from weightsmith.planning.runtimes import support
from weightsmith_app.wizard import background
from weightsmith_app.wizard.screens import model


@pytest.fixture
def searchable_hub(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with SearchableHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with server.for_this_process(monkeypatch, tmp_path_factory.mktemp("cache")):
            yield server
            # A call that outlived its wizard would otherwise try again at the real Hub's address.
            server.faults.clear()
            server.closing.set()
            for thread in threading.enumerate():
                if thread.name == background.__name__:
                    thread.join(60)
        server.shutdown()


@pytest.fixture
def bare_machine(searchable_hub, monkeypatch):
    """No GPU, no runtime, nothing cached and nothing on the Hub, whatever this machine has."""

    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    monkeypatch.setattr(hardware, "host_memory", lambda: hardware.Memory("RAM", 21 * 2**30, 512 * 2**30))
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    monkeypatch.setattr(support.shutil, "which", lambda name: None)
    monkeypatch.setattr(model, "_PAUSE", 0.01)
    monkeypatch.setenv("COLORTERM", "truecolor")
    for name in ("NO_COLOR", "COLORFGBG", "WEIGHTSMITH_THEME"):
        monkeypatch.delenv(name, raising=False)
