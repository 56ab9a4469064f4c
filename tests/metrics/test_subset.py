"""`vlp score --subset` scores the results that have references, and counts the rest."""

import json


def written(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_questions_with_only_blank_answers_are_counted_and_left_out(vlp_command, tmp_path):
    table = written(tmp_path / "q.csv", "question_id,image,question,answer\n1,a.jpg,what?,\n2,b.jpg,what?,blue\n")
    answers = [{"question_id": 1, "answer": "red"}, {"question_id": 2, "answer": "blue"}]
    out, log = vlp_command("score", "vqa", written(tmp_path / "all.json", answers), table, "--subset", "--json")
    assert json.loads(out)["accuracy"] == 100
    assert "questions that have no reference answers (1): 1" in log
    only_blank = written(tmp_path / "blank.json", answers[:1])
    assert "none of the questions" in vlp_command("score", "vqa", only_blank, table, "--subset", fails=True)


def test_results_of_another_split_are_counted_and_left_out(vlp_command, tmp_path):
    table = written(tmp_path / "c.csv", "file,caption,split\na.jpg,a dog,val\nb.jpg,a cat,test\n")
    results = written(tmp_path / "r.json", [{"file": name, "caption": "a dog"} for name in ("a.jpg", "b.jpg")])
    out, log = vlp_command("score", "captions", results, table, "--split=val", "--subset", "--json")
    assert json.loads(out)["ROUGE-L"] == 100
    assert "images of another split (1): b.jpg" in log


def test_a_split_of_a_table_without_splits_points_to_subset(vlp_command, tmp_path):
    table = written(tmp_path / "c.csv", "file,caption\na.jpg,a dog\nb.jpg,a cat\n")
    results = written(tmp_path / "r.json", [{"image_id": "a.jpg", "caption": "a dog"}])
    assert "--subset" in vlp_command("score", "captions", results, table, "--split=val", fails=True)
    assert json.loads(vlp_command("score", "captions", results, table, "--subset", "--json").out)["ROUGE-L"] == 100
