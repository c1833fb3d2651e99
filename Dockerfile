# The official postgres image with stream_ring installed, and preloaded in any
# cluster that it initialises.  POSTGRES may be 15 to 19:
#
#	docker build --build-arg POSTGRES=17 -t stream_ring .

ARG POSTGRES=18

FROM postgres:${POSTGRES} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
	gcc libc6-dev libkrb5-dev liblz4-dev libzstd-dev make postgresql-server-dev-$PG_MAJOR
COPY . /source
RUN make -C /source clean && make -C /source install DESTDIR=/installed

FROM postgres:${POSTGRES}
COPY --from=build /installed/usr /usr
RUN echo "shared_preload_libraries = 'stream_ring'" >>/usr/share/postgresql/$PG_MAJOR/postgresql.conf.sample
