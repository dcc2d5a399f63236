#!/usr/bin/env bash
# Build the image as root on Debian, with no container engine and no registry: the base is made by
# debootstrap, and steps run in a chroot. Further arguments go to `buildah bud`.
set -euo pipefail
cd "$(dirname "$0")/.."
image=${1:?usage: build-with-buildah.sh IMAGE [buildah options]}
base=localhost/cryobench-base:bookworm

if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI) $(RELEASE)' | awk '$2 == "bookworm" && !seen++ {print $1}')
    rootfs=$(mktemp -d)
    trap 'rm -rf --one-file-system "$rootfs"' EXIT
    chmod 755 "$rootfs"
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$rootfs" ${mirror:+"$mirror"}
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$rootfs" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$base"
fi

buildah bud --isolation chroot --pull-never --file docker/Dockerfile --tag "$image" \
    --build-arg BASE_IMAGE="$base" ${PIP_CERT:+--secret "id=ca,src=$PIP_CERT"} "${@:2}" .
