"""Run the Python blocks of the README and of each page, in order, in a scratch folder."""

import contextlib
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pymc_gvi

if __name__ == "__main__":
    docs = Path(__file__).resolve().parent
    pages = [Path(x).resolve() for x in sys.argv[1:]]
    warnings.simplefilter("error", pymc_gvi.ConvergenceWarning)
    for page in pages or [docs.parent / "README.md", *sorted(docs.glob("*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        print(f"{page.name}: {len(blocks)} blocks", flush=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            namespace = {"__name__": "__main__"}
            for number, block in enumerate(blocks, 1):
                exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
