"""Sets from the Hugging Face Hub, fetched by its real client from a server on this machine."""

import hashlib
import json
import re
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from helpers import png, quick_train, read_split, write_parquet
from huggingface_hub import constants

import toughen
from toughen import ToughenError
from toughen.data import ImageSet, open_source
from toughen.data.named_sets import HUB_COPIES, content_checksum

X = torch.randint(256, (30, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(30) % 2
CONVERSION = "refs/convert/parquet"


class Hub(ThreadingHTTPServer):
    """Answers the few requests with which the client lists and downloads a set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.files, self.downloaded = {}, {}, []

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = commit
        self.files[commit] = files


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api)?/datasets/(.+?/.+?)/(\w+)/(.+)", path)
        repository, verb, rest = match.groups() if match else ("", "", "")
        revision, _, self.file = rest.partition("/") if verb == "resolve" else (rest, "", "")
        commit = self.server.commits.get((repository, revision))
        files = self.server.files.get(commit, {})
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
        answer = tree if verb == "tree" else {"id": repository, "sha": commit}
        self.content = files.get(self.file) or json.dumps(answer).encode()
        self.send_response(200 if commit else 404)
        is_known = (repository, "main") in self.server.commits
        if not commit:
            self.send_header("X-Error-Code", "RevisionNotFound" if is_known else "RepoNotFound")
        self.send_header("Content-Length", len(self.content))
        self.send_header("ETag", f'"{hashlib.sha1(self.content).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.downloaded += [self.file] if self.file else []
        self.wfile.write(self.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # whatever the environment sets for the real Hub
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        connect = socket.create_connection

        def connect_to_this_server(target, *arguments, **options):
            assert target == server.server_address, "a test must not reach another host"
            return connect(target, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect_to_this_server)
        server.go_offline = partial(monkeypatch.setattr, constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def shard(tmp_path):
    def content(rows, names=("cat", "dog"), labels=Y):
        write_parquet(tmp_path / "shard", X[rows], labels[rows].tolist(), list(names))
        return (tmp_path / "shard").read_bytes()

    return content


TRAIN, TEST = slice(20), slice(20, 30)


@pytest.fixture
def small_cifar10(monkeypatch):
    """Makes 20 training images in two batches, and 10 test images, the official release."""
    labels = torch.cat([Y[:10], 1 - Y[10:]])
    checksums = {
        "train": content_checksum(ImageSet(X[TRAIN], labels[TRAIN]), in_order=False),
        "test": content_checksum(ImageSet(X[TEST], labels[TEST]), in_order=True),
    }
    copy = HUB_COPIES["cifar10"]._replace(
        sizes={"train": 20, "test": 10}, classes=2, checksums=checksums, batch_starts=((0, 1), (1, 0))
    )
    monkeypatch.setitem(HUB_COPIES, "cifar10", copy)
    return labels


def cifar10_files(shard, labels, train=TRAIN, test=TEST):
    return {
        "plain_text/train-00000-of-00001.parquet": shard(train, labels=labels),
        "plain_text/test-00000-of-00001.parquet": shard(test, labels=labels),
        "plain_text/extra-00000-of-00001.parquet": b"not wanted",
    }


def test_a_named_set_is_fetched_once_and_has_its_official_order(hub, shard, small_cifar10, tmp_path):
    hub.publish("uoft-cs/cifar10", cifar10_files(shard, small_cifar10, train=torch.arange(20).roll(10)))
    assert open_source("cifar10").mirrorable
    assert len(hub.downloaded) == 2
    hub.go_offline()
    (snapshot,) = (tmp_path / "hub").glob("*/snapshots/*")
    for source in ("CIFAR-10", f"cifar10:{snapshot}"):
        for split, rows in (("train", TRAIN), ("test", TEST)):
            images = read_split(source, split)
            assert torch.equal(images.images, X[rows])
            assert torch.equal(images.labels, small_cifar10[rows])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": torch.arange(29, 19, -1)}, "test images do not have the published checksum"),
        ({"train": slice(1, 21)}, "train images do not have the published checksum"),
        ({"train": slice(18)}, "18 train images in place of 20"),
    ],
)
def test_a_copy_that_differs_is_refused(hub, shard, small_cifar10, change, message):
    hub.publish("uoft-cs/cifar10", cifar10_files(shard, small_cifar10, **change))
    with pytest.raises(ToughenError, match=f"{message}; .*hf cache rm dataset/uoft-cs/cifar10"):
        open_source("cifar10")


def test_a_failed_download_names_the_other_way(hub):
    with pytest.raises(ToughenError, match=r"could not be downloaded .* svhn:FOLDER"):
        open_source("svhn")


def test_the_checksums_are_those_of_the_official_releases(real_data):
    for name in ("mnist", "cifar10"):
        images = read_split(real_data / name, "test")
        assert content_checksum(images, in_order=True) == HUB_COPIES[name].checksums["test"]
    batches = open_source(real_data / "cifar10").splits["train"].labels.view(5, -1)
    assert batches[:, :4].tolist() == list(map(list, HUB_COPIES["cifar10"].batch_starts))


def test_tiny_imagenet_gets_its_official_ids_and_their_order(hub, shard, monkeypatch):
    from timm.data import ImageNetInfo

    copy = HUB_COPIES["tiny-imagenet"]
    imagenet = set(ImageNetInfo().label_names())
    assert set(copy.official_names.values()) <= imagenet
    assert not imagenet & copy.official_names.keys()

    monkeypatch.setitem(HUB_COPIES, "tiny-imagenet", copy._replace(sizes={"train": 20, "test": 10}, classes=2))
    names = ["n07920052", "n08742578"]  # espresso, and Chihuahua as a place
    files = {
        "data/train-00000-of-00001-1a.parquet": shard(TRAIN, names),
        "data/valid-0.parquet": shard(TEST, names),
    }
    hub.publish("zh-plus/tiny-imagenet", files)
    images = read_split("tiny-imagenet", "test")
    assert images.class_names == ("n02085620", "n07920052")
    assert torch.equal(images.labels, 1 - Y[TEST])


def test_one_of_several_sets_is_fetched_alone(hub, shard):
    splits = {"train": shard(TRAIN), "test": shard(TEST)}
    files = {f"{size}/{split}-0.parquet": splits[split] for size in ("big", "small") for split in splits}
    hub.publish("someone/pets", files | {"small/extra-0.parquet": b"?"})
    with pytest.raises(ToughenError, match="such as hf:someone/pets/big"):
        open_source("hf:someone/pets")
    assert torch.equal(read_split("hf:someone/pets/small", "test").images, X[TEST])
    assert sorted(hub.downloaded) == ["small/test-0.parquet", "small/train-0.parquet"]
    for name, message in (("hf:someone/else", "could not be downloaded"), ("hf:pets", "hf:OWNER/NAME")):
        with pytest.raises(ToughenError, match=message):
            open_source(name)


def test_a_conversion_works_offline_and_quietly(hub, shard, caplog):
    hub.publish("someone/pets", {"pets.zip": b"?"})
    hub.publish("someone/pets", {"default/train/0000.parquet": shard(TRAIN)}, CONVERSION)
    assert torch.equal(read_split("hf:someone/pets", "train").images, X[TRAIN])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    hub.go_offline()
    assert torch.equal(read_split("hf:someone/pets", "train").images, X[TRAIN])


def test_a_partial_conversion_is_not_taken_for_the_set(hub, shard):
    hub.publish("someone/pets", {"pets.zip": b"?"})
    hub.publish("someone/pets", {"default/partial-train/0000.parquet": shard(TEST)}, CONVERSION)
    with pytest.raises(ToughenError, match="only its first part"):
        open_source("hf:someone/pets")
    assert not hub.downloaded


def test_image_files_are_fetched_if_there_is_no_conversion(hub):
    files = {f"data/train/{row:02}.png": png(X[row]) for row in range(10)}
    lines = [json.dumps({"file_name": f"{row:02}.png", "label": int(Y[row])}) for row in range(10)]
    hub.publish("someone/pets", files | {"data/train/metadata.jsonl": "\n".join(lines).encode(), "old.zip": b"?"})
    for _ in ("online", "offline"):
        images = read_split("hf:someone/pets", "train")
        assert torch.equal(images.images, X[:10])
        assert torch.equal(images.labels, Y[:10])
        hub.go_offline()
    assert "old.zip" not in hub.downloaded


def test_a_run_keeps_to_its_commit(hub, shard, tmp_path):
    hub.publish("someone/pets", {"train.parquet": shard(TRAIN), "test.parquet": shard(TEST)})
    commit = open_source("hf:someone/pets").commit
    run = quick_train("smallcnn", "hf:someone/pets", epochs=1, method="natural", out=tmp_path / "run")
    hub.publish("someone/pets", {"train.parquet": shard(slice(14)), "test.parquet": shard(slice(14, 30))})
    assert len(open_source(f"hf:someone/pets@{commit}").splits["train"]) == 20
    quick_train("smallcnn", "hf:someone/pets", epochs=1, method="natural", out=run.path)
    for data, codes in ((None, []), ("hf:someone/pets", ["training-images-left-out"])):
        result = toughen.evaluate(run.path, data, attacks="fgsm", progress=False)
        assert result.n == 10
        assert [code for code in result.warning_codes if "training-images" in code] == codes
