ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .
# Such as gpu,grpc. Declared only here, so that other extras reuse the compiled wheel.
ARG EXTRAS=
RUN python -m venv /opt/loadstone \
    && /opt/loadstone/bin/pip install --no-cache-dir "$(echo /wheels/loadstone-*.whl)${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON}-slim
ARG EXTRAS=
# Triton compiles its launchers with a C compiler, at run time.
RUN case ",$EXTRAS," in *,gpu,*) \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* ;; \
    esac
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 1000 --create-home loadstone && install --directory --owner loadstone /home/loadstone/.cache
COPY --from=build /opt/loadstone /opt/loadstone
ENV PATH=/opt/loadstone/bin:$PATH
USER 1000
WORKDIR /home/loadstone
EXPOSE 8000
ENTRYPOINT ["loadstone", "serve", "--host", "0.0.0.0"]
