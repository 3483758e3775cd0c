import os

from support.runs import ROOT


def test_it_writes_the_shipped_files_and_keeps_the_user_s_edits(tmp_path, branchfit_cli):
    assert branchfit_cli("init", tmp_path)[0] == 0
    for name in ("slurm/chain.sh", "slurm/stage.sbatch", "sweeps/head.yaml", "sweeps/comparisons/few_labels.yaml"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()
    assert os.access(tmp_path / "slurm/submit.sh", os.X_OK)
    (tmp_path / "slurm/site.sh").write_text("export SBATCH_PARTITION=mine")
    (tmp_path / "sweeps/head.yaml").unlink()
    code, _, errors = branchfit_cli("init", tmp_path)
    assert code == 0 and errors.count("Kept your") == 1 and (tmp_path / "sweeps/head.yaml").is_file()
    assert (tmp_path / "slurm/site.sh").read_text() == "export SBATCH_PARTITION=mine"


def test_a_mistyped_sweep_is_told_the_shipped_ones(tmp_path, monkeypatch, branchfit_cli):
    monkeypatch.chdir(tmp_path)
    for name in ("haed", "mine/head.yaml"):
        code, _, errors = branchfit_cli("sweep", name)
        assert code == 1 and "name one of adapter, classifier, finetune, head" in errors
