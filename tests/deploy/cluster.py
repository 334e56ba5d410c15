"""A real kube-apiserver, with no nodes, for the length of a test class."""

import json
import os
import secrets

from servers import ServerTest, eventually, free_ports, run


def stand_in_definition(kind):
    """Lets the server store one of the Prometheus operator's kinds. It checks none of its spec."""
    plural = kind.lower() + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class ClusterTest(ServerTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        client, peer, cls.port = free_ports(3)
        client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        cls.token = secrets.token_hex()
        (cls.folder / "tokens").write_text(f"{cls.token},test,1,system:masters\n")
        run("openssl", "genrsa", "-out", cls.folder / "key")
        cls.start(
            "etcd",
            f"--data-dir={cls.folder}/etcd",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            ready=lambda: run("etcdctl", f"--endpoints={client}", "endpoint", "health"),
        )
        cls.start(
            "kube-apiserver",
            f"--etcd-servers={client}",
            f"--cert-dir={cls.folder}",
            f"--secure-port={cls.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            f"--token-auth-file={cls.folder}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={cls.folder}/key",
            f"--service-account-signing-key-file={cls.folder}/key",
            ready=lambda: cls.kubectl("get", "--raw=/readyz"),
        )
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        eventually(lambda: cls.kubectl("label", "namespace", "default", restricted))
        for kind in ("PodMonitor", "PrometheusRule"):
            cls.kubectl("apply", "-f-", stdin=json.dumps(stand_in_definition(kind)))
        cls.kubectl("wait", "--for=condition=Established", "crd", "--all")

    @classmethod
    def kubectl(cls, *arguments, stdin=None):
        return cls._client("kubectl", f"--cache-dir={cls.folder}/cache", *arguments, stdin=stdin)

    @classmethod
    def helm(cls, *arguments, values):
        return cls._client("helm", *arguments, "--values=-", stdin=json.dumps(values))

    @classmethod
    def _client(cls, *command, stdin):
        server = {
            "server": f"https://127.0.0.1:{cls.port}",
            "certificate-authority": f"{cls.folder}/apiserver.crt",
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": cls.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (cls.folder / "kubeconfig").write_text(json.dumps(config))
        env = {"PATH": os.environ["PATH"], "HOME": cls.folder}
        return run(*command, f"--kubeconfig={cls.folder}/kubeconfig", stdin=stdin, env=env)
