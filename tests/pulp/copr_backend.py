"""The requests that copr-backend makes to Pulp."""

import json
import time
from functools import partial
from pathlib import Path

import requests


class CoprBackend:
    def __init__(self, pulp, *, is_baseline=False):
        """Only a baseline has copr-backend's password authentication and polling, which are slow."""
        self.pulp, self.poll_interval = pulp, 5 if is_baseline else 0.1
        with_password = partial(requests.request, auth=("admin", pulp.password))
        self.request = with_password if is_baseline else pulp.session.request

    def send(self, method, path, **options):
        url = self.pulp.url + (path if path.startswith("/") else f"/pulp/api/v3/{path}")
        response = self.request(method, url, **options)
        assert response.ok, response.text
        body = response.json() if response.content else {}
        if response.status_code == 202:
            while not body.get("finished_at"):
                time.sleep(self.poll_interval)
                body = self.send("GET", body.get("task") or body["pulp_href"])
            assert body["state"] == "completed", body
        return body

    def find_href(self, kind, name):
        return self.send("GET", f"{kind}/rpm/rpm/", params={"name": name, "limit": 1})["results"][0][
            "pulp_href"
        ]

    def create_repository(self, name):
        body = {"name": name, "retain_repo_versions": 1, "retain_package_versions": 0}
        repository = self.send("POST", "repositories/rpm/rpm/", json=body)["pulp_href"]
        self._distribute(name, repository)
        self._publish(repository)

    def enable_devel_mode(self, name):
        self._distribute(f"{name}-devel", self.find_href("repositories", name))
        self.release(name)

    def release(self, name):
        query = {"repository": self.find_href("repositories", name), "limit": 1}
        (newest,) = self.send("GET", "publications/rpm/rpm/", params=query)["results"]
        body = {"publication": newest["pulp_href"], "repository": None}
        self.send("PATCH", self.find_href("distributions", name), json=body)

    def add_build(self, name, build_id, rpms):
        labels = json.dumps({"build_id": build_id, "chroot": name.rpartition("/")[2]})
        prns = [
            self.send(
                "POST",
                "content/rpm/packages/upload/",
                data={"pulp_labels": labels},
                files={"file": (Path(rpm).name, Path(rpm).read_bytes())},
            )["prn"]
            for rpm in rpms
        ]
        repository = self.find_href("repositories", name)
        for prn in prns:  # it looks for equal NEVRAs
            self.send("GET", f"content/rpm/packages/{prn.rpartition(':')[2]}/")
        self.modify(repository, add_content_units=prns)

    def delete_build(self, name, build_id):
        query = {"q": f'(pulp_label_select="build_id={build_id}")', "fields": "prn"}
        prns = [unit["prn"] for unit in self.send("GET", "content/rpm/packages/", params=query)["results"]]
        self.modify(self.find_href("repositories", name), remove_content_units=prns)

    def _distribute(self, name, repository):
        body = {"name": name, "base_path": name, "repository": repository}
        self.send("POST", "distributions/rpm/rpm/", json=body)

    def modify(self, repository, **body):
        self.send("POST", f"{repository}modify/", json=body)
        self._publish(repository)

    def _publish(self, repository):
        self.send("POST", "publications/rpm/rpm/", json={"repository": repository})
