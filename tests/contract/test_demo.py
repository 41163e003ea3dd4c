from bayes_fmri.jobs.demo import run_demo


def test_the_demo_prints_its_tables_and_writes_its_figures(tmp_path, capsys):
    run_demo(tmp_path / "tour")
    printed = capsys.readouterr().out
    for expected in ("individual", "pooled", "max_r_hat", "0 divergences", "spatial", "support"):
        assert expected in printed
    assert len(list((tmp_path / "tour").glob("demo_*.png"))) == 4
