import pytest

RESUMED = "resumed run equals the whole one: True"


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning(run):
    *_, model, resumed = run("with_lightning.py")
    assert "out_features=128" in model
    assert float(model.split()[-1].rstrip("%")) > 90
    assert resumed == RESUMED


def test_hugging_face_trainer(run):
    assert run("with_trainer.py")[-3:] == ["2 heads, 80 hidden units", "after 5, 6: 7", RESUMED]
