import pytest


def test_every_kind_learns(run, idx_folder):
    lines = run("fashion_cnn.py", idx_folder, "--kinds", "binary", "float", "frozen")
    rows = {row[0]: row for row in (line.replace(",", "").split() for line in lines[-3:])}
    assert all(float(row[1].rstrip("%")) > 95 for row in rows.values())
    weights = 2 * 9 * (32**2 + 64**2)
    assert int(rows["float"][-1]) - int(rows["binary"][-1]) == 4 * weights - weights // 8


def test_a_folder_without_data_is_named(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("fashion_cnn.py", tmp_path)
    assert str(tmp_path) in capsys.readouterr().err
