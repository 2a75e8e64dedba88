FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY policies policies
COPY src src
RUN cargo build --release --locked && strip target/release/leasegate && install -d -m 700 /out/state

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/leasegate /usr/local/bin/
COPY --from=build --chown=65532:65532 /out/ /var/lib/leasegate/
ENV LEASEGATE_CONFIG=/etc/leasegate/leasegate.toml
USER 65532
EXPOSE 8700
ENTRYPOINT ["leasegate"]
CMD ["serve"]
