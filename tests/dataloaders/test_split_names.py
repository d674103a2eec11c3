import tensorflow as tf

from ctx_tf.dataloaders.input_reader import read_worker_records


def test_read_worker_records_reads_every_split_for_all(scenes):
    records = read_worker_records([scenes], ["all"], tf.distribute.InputContext(), 0)
    assert len({record for record, _ in records.as_numpy_iterator()}) == 11 + 13
