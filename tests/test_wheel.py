import zipfile

from hatchling.builders.wheel import WheelBuilder

import ulna
from tests.support.resources import ROOT


def test_the_wheel_is_pure_python_for_any_platform(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith(f"ulna-{ulna.__version__}-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {"ulna/__init__.py", "ulna/py.typed"} <= set(files)
    assert not [name for name in files if name.endswith((".so", ".o", ".a", ".c", ".h", ".s"))]
