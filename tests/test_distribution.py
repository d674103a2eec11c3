"""A real run of the command line on two workers of two replicas each."""

from ctx_tf.data.records import read_split
from tools.check_devices import check_image_coverage, record_run


def test_train_and_eval_divides_images_among_workers_and_replicas(scenes, tmp_path):
    flags = ["--config_file=demo", "--context=none", "--batch_size=8"]
    flags += ["--params_override=trainer.train_steps=4"]
    run = record_run(scenes, tmp_path, flags, worker_count=2, replicas=2)

    assert [[len(step) for step in steps] for steps in run.training_steps] == [[2] * 4] * 4
    shares = [
        {
            image_id
            for steps in run.training_steps[first : first + 2]
            for step in steps
            for image_id in step
        }
        for first in (0, 2)
    ]
    assert not shares[0] & shares[1]
    assert shares[0] | shares[1] == {record.source_id for record in read_split(scenes, "train")}
    evaluated = [{index for step in steps for index in step} for steps in run.evaluation_steps]
    assert set().union(*evaluated) == set(range(13)) and max(map(len, evaluated)) < 13
    assert run.metrics["pictures"] == 13
    assert [check for check in check_image_coverage(run, scenes, 2) if not check.passed] == []
    assert "4 CPU devices of 2 workers" in run.output
