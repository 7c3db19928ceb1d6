from tests.frameworks.real import jobs, older
from tests.frameworks.real.test_skip_llamafactory import assert_a_job_finishes


def test_train(tmp_path):
    older.save_model(model := tmp_path / "model")
    records = jobs.plant(tmp_path / "media", "image", "video")
    assert_a_job_finishes(tmp_path, records, model, template="qwen2_vl")
