apiVersion: v2
name: attnprep
description: An inference engine with one attnprep sidecar for each of its GPUs
# The release of all of attnprep. The program and the Python package read it from here.
version: &release 0.2.0
appVersion: *release
kubeVersion: ">=1.34.0-0"
