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


def test_hugging_face_trainer_with_packed_weights(run):
    sizes, *rest = run("with_trainer_packed.py")[-3:]
    saved, as_floats = (int(word) for word in sizes.split() if word.isdigit())
    assert saved < 0.55 * as_floats
    assert rest == ["after 5, 6: 7", RESUMED]
