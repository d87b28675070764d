"""Running the code in a page of the manual."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIBRARIES_PAGE = ROOT / "docs" / "libraries.md"  # tests/libraries runs it, where those libraries are


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


def run_code(page):
    """As one script, in the current directory."""
    script = Path.cwd() / f"{page.stem}_page.py"
    script.write_text(code_of(page))
    runpy.run_path(str(script), run_name="__main__")
