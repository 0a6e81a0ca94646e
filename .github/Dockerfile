# What `make test` expects of a machine. It takes packages and a kernel from Debian, and GitHub's runners have Ubuntu.
FROM rust:1.95-bookworm
RUN rustup component add clippy rustfmt
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
COPY --from=docker:28-cli /usr/local/bin/docker /usr/local/bin/
COPY --from=docker:28-cli /usr/local/libexec/docker/cli-plugins/docker-buildx /usr/local/libexec/docker/cli-plugins/
