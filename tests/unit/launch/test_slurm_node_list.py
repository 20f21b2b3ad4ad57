"""Parsing SLURM's compressed lists of host names."""

from nemo_like_aligner.launch import cluster


def test_the_first_host_is_extracted():
    node_lists = ["n1", "gpu[03-05,9],x1", "a,b[1-2]", "rack[2-3]-n[07,11]"]
    assert list(map(cluster.get_first_host, node_lists)) == ["n1", "gpu03", "a", "rack2-n07"]
