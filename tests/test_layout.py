"""The shape of the source tree. `make lint` checks the imports between its folders."""

from collections import Counter
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
MOST_MODULES = 15


def test_no_source_folder_holds_more_than_15_modules():
    # .typing/opledger links every folder that is installed, apart from api/.
    folders = [path.resolve() for path in (CHECKOUT / ".typing/opledger").iterdir() if path.is_dir()]
    sources = (path for folder in (CHECKOUT / "api", *folders) for path in folder.rglob("*.py"))
    modules = Counter(str(path.parent) for path in sources)
    assert modules[str(CHECKOUT.resolve() / "core")]
    assert {folder: count for folder, count in modules.items() if count > MOST_MODULES} == {}
