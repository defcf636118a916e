import sys
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
# name: how many pictures it draws, and something that it must show
SHOWN = {
    "1_first_run": (2, "temperature 0: 'Return the "),
    "2_new_architecture": (0, "One seed cannot tell"),
    "3_corpus_and_tokenizer": (1, "36 tokens"),
}
SHORTER = {
    "max_steps 200 --val_every 40": "max_steps 20 --val_every 10",
    "10k 20k 40k --tune --probes --seeds 2": "10k --max_tokens 4000 --seeds 1",  # tests/comparison has those options
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_bare_and_runs_in_an_empty_folder_with_no_network(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)

    for cell in notebook.cells:
        for long, short in SHORTER.items():
            cell.source = cell.source.replace(long, short)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # the kernel's Python is this one
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if output.output_type == "error"]  # `%run` only shows a failed command
    pictures, text = SHOWN[path.stem]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
    assert text in "".join(output.get("text", "") for output in outputs)
