PREFIX ?= /usr/local
PYTHON ?= python3
# Large downloads and the guest image live outside the checkout, readable by unprivileged users.
CACHE ?= /var/cache/eggcracker
CUT ?= eggcracker-probe.py
PY := .venv/bin/python
export PYTHONDONTWRITEBYTECODE := 1
TOOLS := PYTHONPATH=tests/support

.PHONY: test test-vm test-guest test-hosts test-runtimes test-sweeps test-faults test-packaging \
	test-pythons test-mutants lint bench bench-vm qualify qualify-vm cut install uninstall

# The folders run side by side, but not under systemd: there a test cannot tell whose a scope is.
FOLDERS := $(addprefix tests/,revoke watch run kill approvals library probe)
JOBS ?= $(if $(wildcard /run/systemd/system),1,7)
.PHONY: $(FOLDERS)

test: need-pytest
	@$(MAKE) --no-print-directory --keep-going --output-sync --jobs=$(JOBS) $(FOLDERS)

# Status 5 says that ARGS chose no test in this folder.
$(FOLDERS): need-pytest
	$(PY) -m pytest -q -m 'not (systemd or runtimes or packaging or pythons)' $@ $(ARGS) || [ $$? = 5 ]

test-sweeps: need-pytest
	$(PY) -m pytest tests/sweeps $(ARGS)

test-faults: need-pytest
	FAULTS=all $(PY) -m pytest tests/sweeps/test_faults.py $(ARGS)

test-packaging: need-pytest need-mypy
	$(PY) -m pytest -m packaging $(ARGS)

# The oldest supported Python, a build that lacks some constants, and conda-forge's newest.
CONDA = micromamba create -y -q -c conda-forge -p $(CACHE)/pythons
test-pythons: need-pytest
	$(CONDA)/3.9 python=3.9
	$(CONDA)/3.10.13 python=3.10.13
	$(CONDA)/newest python
	PYTHONS=$(CACHE)/pythons $(PY) -m pytest -m pythons $(ARGS)

test-mutants: need-pytest
	$(TOOLS) $(PY) tests/tools/mutants.py $(ARGS)

test-runtimes: need-pytest
	tests/tools/runtimes.sh $(CACHE)/runtimes
	RUNTIMES=$(CACHE)/runtimes $(PY) -m pytest -m runtimes $(ARGS)

lint: need-ruff need-mypy
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict eggcracker.py

bench:
	$(TOOLS) /usr/bin/python3 tests/tools/bench.py $(ARGS)

qualify:
	$(TOOLS) /usr/bin/python3 tests/tools/qualify.py $(ARGS)

# The guest has no package index, and is too slow for the fault sweep. See vm.sh for its settings.
DEBIAN ?= 12
export DEBIAN
IMAGE = $(CACHE)/vm/debian-$(DEBIAN).img
GUEST = TIMEOUT=3600 tests/tools/vm.sh run $(CACHE)/vm .

test-vm: $(IMAGE)
	$(GUEST) "CI=$(CI) make test ARGS=\"$(ARGS)\""

# Only what needs systemd or an old kernel. Debian 11's pytest ignores `pythonpath`.
test-guest: $(IMAGE)
	$(GUEST) "CI=$(CI) $(TOOLS) python3 -B -m pytest -m 'systemd or old_kernel' $(ARGS)"

test-hosts:
	$(MAKE) test-guest ARGS='-rP -k every_host' DEBIAN=11 KERNEL=6.1
	$(MAKE) test-guest ARGS='-rP -k every_host' DEBIAN=12 KERNEL=6.1
	$(MAKE) test-guest ARGS='-rP -k every_host' DEBIAN=12 KERNEL=6.12
	$(MAKE) test-guest ARGS='-rP -k every_host' DEBIAN=12 KERNEL=6.1 CGROUPS=hybrid
	$(MAKE) test-guest ARGS='-rP -k every_host' DEBIAN=13 KERNEL=6.12

bench-vm: $(IMAGE)
	$(GUEST) 'make bench ARGS=peers'

qualify-vm: $(IMAGE)
	KERNEL=6.1 $(GUEST) 'make qualify ARGS=3'
	KERNEL=6.12 $(GUEST) 'make qualify ARGS=3'

$(IMAGE): tests/tools/vm.sh
	tests/tools/vm.sh build $(CACHE)/vm

# Part 1 alone: preflight and the probe. Any other command is a usage error.
cut:
	sed '/^# ==== 2 /,$$d' eggcracker.py >$(CUT)
	chmod 755 $(CUT)

install:
	install -D -m 755 eggcracker.py $(DESTDIR)$(PREFIX)/bin/eggcracker

uninstall:
	rm -f $(DESTDIR)$(PREFIX)/bin/eggcracker

# Debian's Python lacks ensurepip until python3-venv is installed; the system's packages then serve.
$(PY):
	if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then $(PYTHON) -m venv .venv; \
	else $(PYTHON) -m venv --without-pip --system-site-packages .venv; fi

need-%: $(PY)
	@$(PY) -c 'import $*' 2>/dev/null || $(PY) -m pip install -q $* || \
	{ echo "cannot install $*: install python3-venv, remove .venv and try again" >&2; exit 1; }
