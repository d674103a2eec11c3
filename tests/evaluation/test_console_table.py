from ctx_tf.evaluation.console_table import print_metrics
from ctx_tf.evaluation.metrics import compute_metrics
from tests.evaluation.splits import build_detections, build_record, build_split

BOX = [0, 0, 40, 40]


def test_print_metrics_shows_percentages_and_literal_names(capsys):
    pair = build_record([BOX, BOX], [1, 2], masked=[0]), build_detections([BOX], masks=True)
    print_metrics(compute_metrics(build_split(pair, classes=["[/b]:cat:", "狗", "absent"])))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["all", "2", "50.0", "50.0", "50.0", "50.0", "100.0"] in rows
    assert ["[/b]:cat:", "1", *["100.0"] * 5] in rows
    assert ["狗", "1", *["0.0"] * 4, "-"] in rows
    assert not any("absent" in row for row in rows)


def test_print_metrics_omits_rarest_classes(capsys):
    pair = build_record([BOX] * 131, [*range(1, 131), 130]), build_detections()
    print_metrics(compute_metrics(build_split(pair, classes=[f"c{k}" for k in range(1, 131)])))
    text = capsys.readouterr().out
    assert "c130" in text
    assert "c129" not in text
    assert "30 rarest" in text


def test_print_metrics_rounds_threshold_down(capsys):
    print_metrics(
        compute_metrics(build_split((build_record([BOX]), build_detections([BOX], [0.9999]))))
    )
    assert "threshold of 0.499:" in capsys.readouterr().out
