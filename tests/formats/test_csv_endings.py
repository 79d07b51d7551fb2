import shardmill


def test_an_empty_last_cell_is_null_though_no_newline_follows(saved):
    source = saved("in.csv", 'a,b\n"x",y\n"x",')
    assert shardmill.read(source).read_all()["b"].to_pylist() == ["y", None]
