"""The first examples of docs/extending.md run as one program."""

from doc_examples import EXTENDING, check_baseline_data_and_objective, examples_under


def test_a_new_baseline_trains_on_a_new_data_set_with_a_new_objective(tmp_path):
    examples = examples_under(EXTENDING, "A baseline", "A data set", "An objective", "Running those three")
    check_baseline_data_and_objective(examples, tmp_path)
