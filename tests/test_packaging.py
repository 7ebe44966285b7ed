import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_both_packages(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = (path.relative_to(root) for root in (ROOT / "core", ROOT / "app") for path in root.rglob("*.*"))
    wanted = {str(path) for path in files if path.suffix != ".pyc"}
    assert "weightsmith_app/wizard/wizard.tcss" in wanted
    assert wanted <= shipped
