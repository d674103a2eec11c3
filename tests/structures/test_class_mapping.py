from ctx_tf.structures.class_mapping import merge_category_ids


def test_merge_category_ids_keeps_first_ids_and_never_repeats_one():
    tables = [(["cat", "dog"], [0, 1]), (["Dog", "fox", "owl", "elk"], [7, "1", 0, "n02"])]
    classes = ["owl", "dog", "cat", "fox", "elk"]
    assert merge_category_ids(classes, tables) == [9, 1, 0, 8, "n02"]
