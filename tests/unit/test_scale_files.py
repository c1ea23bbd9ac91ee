"""Rewriting a profile or an overlay changes the numbers and no other byte."""

import pytest
from ruamel.yaml import YAML

from headrace.cli.scale_files import Overlay, size_profile
from headrace.cli.yaml_file import YamlFile
from headrace.model.errors import ConfigError


def sized(tmp_path, text):
    path = tmp_path / "profile.yaml"
    path.write_bytes(text.encode())
    profile = YamlFile(path)
    size_profile(profile, 40, 4)
    profile.save()
    return path.read_bytes().decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# é\npartitions:   10  # why\n\nreplicas: '1'\n", "# é\npartitions:   40  # why\n\nreplicas: 4\n"),
        ("\ufeff# é\r\nPartitions: 10\r\n", "\ufeff# é\r\nPartitions: 40\r\nreplicas: 4\r\n"),
        ("", "partitions: 40\nreplicas: 4\n"),
        ("# only this", "# only this\npartitions: 40\nreplicas: 4\n"),
        ("---\n# only this\n", "---\n# only this\npartitions: 40\nreplicas: 4\n"),
        ("kafka:\n  topic_prefix: a.", "kafka:\n  topic_prefix: a.\npartitions: 40\nreplicas: 4\n"),
        ("partitions:  # later\nreplicas:\n", "partitions: 40  # later\nreplicas: 4\n"),
        ('{"partitions": 10}', '{replicas: 4, "partitions": 40}'),
        (
            "partitions:\n    WorkFlow: 20 # hot\n",
            "partitions:\n    default: 40\n    WorkFlow: 40 # hot\nreplicas: 4\n",
        ),
        ("partitions.WorkFlow: 20\n", "partitions.WorkFlow: 40\npartitions: 40\nreplicas: 4\n"),
    ],
)
def test_a_profile_keeps_its_form(tmp_path, before, after):
    assert sized(tmp_path, before) == after
    assert sized(tmp_path, after) == after


def test_a_shared_value_is_not_changed_behind_its_other_uses(tmp_path):
    with pytest.raises(ConfigError, match="partitions is not a plain value"):
        sized(tmp_path, "threads: &n 10\npartitions: *n\n")


@pytest.mark.parametrize(
    "replicas",
    [
        "",
        "replicas:\n",
        "replicas: []\n",
        "replicas:\n- name: other\n  count: 9\n",
        "replicas:\n  # ours\n  - name: workflowconsumer\n    count: 1 # few\n  - name: other\n    count: 9\n",
        "replicas:\n  - name: workflowrouterconsumer\n",
    ],
)
def test_an_overlay_gets_the_entries_that_it_lacks(tmp_path, replicas):
    before = f"# mine\n{replicas}resources:\n- ../base\n"
    (tmp_path / "kustomization.yml").write_text(before)
    overlay = Overlay(tmp_path)
    overlay.set_replicas(4)
    after = overlay.kustomization.text
    document = YAML(typ="safe").load(after)
    others = {"other": 9} if "other" in before else {}
    counts = {entry["name"]: entry["count"] for entry in document["replicas"]}
    assert counts == {"workflowconsumer": 4, "workflowrouterconsumer": 4, **others}
    assert (document["resources"], after.count("#"), overlay.profile) == (["../base"], before.count("#"), None)


@pytest.mark.parametrize(("before", "after"), [(100, 40), (10, 40), (6, 6)])
def test_kedas_maximum_is_capped_by_partitions_and_follows_them(tmp_path, before, after):
    patch = "patches:\n- patch: |\n    - op: replace\n      path: /spec/maxReplicaCount\n      value: {}\n"
    resource = "spec:\n  # maxReplicaCount: 99\n  minReplicaCount: 1\n  maxReplicaCount: {}\n---\nkind: Other\n"
    (tmp_path / "kustomization.yaml").write_text(patch.format(before))
    (tmp_path / "keda.yaml").write_text(resource.format(before))
    overlay = Overlay(tmp_path)
    overlay.cap_autoscaling(former_partitions=10, partitions=40)
    assert [file.text for file in overlay.files] == [patch.format(after), resource.format(after)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "no kustomization.yaml"), ("replicas: [", "not valid YAML"), ("replicas: 3", "should be a list")],
)
def test_a_bad_overlay_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "kustomization.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Overlay(tmp_path).set_replicas(2)
