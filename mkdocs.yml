site_name: rlaudit
site_description: Audit a trained reinforcement-learning policy for ownership, privacy and backdoors.
strict: true
exclude_docs: |
  *.py
  __pycache__/
use_directory_urls: false
theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false  # it would be fetched from another site
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/generated_signatures.py]
            docstring_options: {warn_missing_types: false}
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Walk-throughs:
      - Who leaked my robot's policy?: guide-leak.md
      - Who trained on my data?: guide-data.md
      - Does my policy leak patients?: guide-patients.md
      - May I trust this downloaded model?: guide-download.md
      - Auditing a LeRobot policy: guide-lerobot.md
  - Audits:
      - Watermarks: marks.md
      - Tracing a leak: trace.md
      - Watermarking a LeRobot policy: lerobot-marks.md
      - Watermarking a data set: data-marks.md
      - Ownership: ownership.md
      - Comparing weights: lineage.md
      - Privacy: privacy.md
      - Defences: defend.md
      - Backdoors: backdoor.md
      - Observation triggers: triggers.md
      - Checking files: check.md
      - Inventory: inventory.md
      - Monitoring: monitor.md
      - Suites: suites.md
  - How it works:
      - Watermarks: methods/marks.md
      - Tracing: methods/trace.md
      - LeRobot watermarks: methods/lerobot-marks.md
      - Data watermarks: methods/data-marks.md
      - Fingerprints: methods/ownership.md
      - Lineage: methods/lineage.md
      - Privacy and defences: methods/privacy.md
      - Backdoors: methods/backdoor.md
      - Observation triggers: methods/triggers.md
      - Checking files: methods/check.md
      - Inventory: methods/inventory.md
      - Monitoring: methods/monitor.md
  - Reference:
      - Policy formats: formats.md
      - LeRobot policies: lerobot.md
      - Trajectories: trajectories.md
      - Running long work: running.md
      - Python and the command line: api.md
      - Python reference: reference.md
      - Architecture: architecture.md
  - Papers: papers.md
  - Benchmarks:
      - Error rates: benchmarks.md
      - Watermarks: benchmarks/marks.md
      - Ownership: benchmarks/ownership.md
      - Privacy: benchmarks/privacy.md
      - Backdoors in games: benchmarks/backdoor.md
      - Observation triggers: benchmarks/triggers.md
      - Files: benchmarks/files.md
      - Speed: benchmarks/speed.md
