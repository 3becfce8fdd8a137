site_name: intervene
site_description: Interventions and Distributed Alignment Search for PyTorch and Hugging Face models
use_directory_urls: false  # so that the site also opens from a folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]

hooks: [docs/api_page.py]
exclude_docs: |
  *.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/api_page.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: false
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

not_in_nav: results/**/tables.md

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/find.md
      - tutorials/believe.md
      - tutorials/circuit.md
  - How-to guides:
      - how-to/commands.md
      - how-to/locate.md
      - how-to/das.md
      - how-to/sweeps.md
      - how-to/audit.md
      - how-to/aligning.md
      - how-to/examples.md
      - how-to/causal.md
      - how-to/images.md
      - how-to/sites.md
      - how-to/edits.md
      - how-to/generation.md
      - how-to/experts.md
      - how-to/patching.md
      - how-to/circuits.md
      - how-to/features.md
      - how-to/experiments.md
      - how-to/steering.md
      - how-to/reft.md
      - how-to/results.md
      - how-to/saving.md
      - how-to/large-models.md
      - how-to/ace.md
      - how-to/credo.md
  - Concepts:
      - concepts/README.md
      - concepts/glossary.md
      - concepts/coming-from.md
      - concepts/shortcuts.md
  - Reference:
      - api.md
      - reference/commands.md
      - reference/files.md
      - reference/components.md
      - reference/models.md
      - reference/edits.md
      - reference/metrics.md
      - reference/methods.md
      - reference/audit.md
      - reference/shortcuts.md
      - reference/formats.md
      - development.md
  - Studies:
      - results.md
      - results/equality/README.md
      - results/monli/README.md
      - results/locate/README.md
      - results/ioi/README.md
      - results/natural/README.md
      - results/nonlinear/README.md
      - results/calibration/README.md
      - results/causalgym/README.md
      - results/mib/README.md
      - results/ravel/README.md
      - results/gpt2-circuits/README.md
      - results/features/README.md
      - results/shapes/README.md
      - results/reft-json/README.md
      - results/tracing/README.md
      - results/effects/README.md
      - results/benchmarks/README.md
