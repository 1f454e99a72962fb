from benchmarks import gpu


def test_its_small_size_runs_every_check_on_the_cpu(capsys):
    assert gpu.main(["--small", "--device", "cpu"]) == []
    table = capsys.readouterr().out
    for name in ("`verify`", "`inspect`", "`revert`", "`heal`", "`patch`", "`LogitWatch`", "rescue=True", "fitting"):
        assert name in table
