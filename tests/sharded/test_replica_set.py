def test_sharding_a_replica_set_is_refused_with_the_remedy(cli):
    refused = cli("shard", "apply", check=False)
    assert refused.returncode == 1
    assert "point it at the cluster's mongos" in refused.stderr
