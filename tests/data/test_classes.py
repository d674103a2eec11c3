from tests.data.sources import (
    A,
    Scene,
    convert_files,
    create_coco,
    create_flat_voc,
    edit_entry,
    read_log_entries,
)


def test_collect_classes_merges_letter_case_except_in_symbols(tmp_path):
    names = ["dog", " Dog ", "dog\x7f", "a", "A"]
    dataset = convert_files(
        tmp_path, create_flat_voc([Scene("a", [(n, 1, 1, 9, 9) for n in names])])
    )
    assert dataset.classes == ("A", "a", "dog")
    assert dataset.splits["train"].class_objects == (1, 1, 3)


def test_collect_classes_merges_ids_of_one_name(tmp_path):
    document = edit_entry(create_coco([A]), "categories", 1, name="cat")
    dataset = convert_files(tmp_path, {"a.jpg": A, "labels.json": document})
    assert dataset.splits["train"].class_objects == (2,)
    assert read_log_entries(dataset, "repairs") == [("classes of one name joined", ".")]
