from tests.frameworks.real.recipes import compare_runs, write_records

TASK = """
task: my_task
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function visuals.of
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 2}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
# As in its own tasks, a video is a path and an image is already open.
VISUALS = """
from PIL import Image

def of(doc):
    return [doc["path"] if doc["path"].endswith(".mp4") else Image.open(doc["path"])]
"""
FLAGS = (
    "--include_path . --device cpu "
    "--model_args pretrained=$MODEL,device_map=cpu,max_num_frames=4,min_pixels=4096"
)


def test_the_qwen_wrapper_answers(tmp_path, files, model):
    def write_dataset(folder, names):
        records = [{"path": str(files / n), "question": n, "answer": "Bars."} for n in names]
        write_records(folder / "questions.jsonl", records)
        (folder / "task.yaml").write_text(TASK)
        (folder / "visuals.py").write_text(VISUALS)

    compare_runs("lmms-eval", FLAGS, write_dataset, tmp_path, model)
