site_name: lightning_robust
site_description: Robust training and evaluation as PyTorch Lightning callbacks
site_dir: build/site
use_directory_urls: false # so that the pages also open from disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/_site/repository_files.py]
watch: [CHANGELOG.md, CONTRIBUTING.md, callbacks, examples, lightning_robust]
extra_css: [_site/extra.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  icon:
    logo: material/shield-half-full
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Use dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Use light colours }

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_site/docstrings.py]
            filters: public # of a package, the names in its __all__
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: false
            line_length: 88
            docstring_section_style: list
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            show_labels: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - how-to/choose-a-method.md
      - how-to/use-your-module.md
      - how-to/train-an-ensemble.md
      - how-to/evaluate.md
      - how-to/run-an-audit.md
      - how-to/audit-a-pretrained-model.md
      - how-to/attack-a-table.md
      - how-to/check-gradient-masking.md
      - how-to/validate-geometry.md
      - how-to/use-the-command-line.md
      - how-to/scale-out.md
      - how-to/extending.md
  - Explanation:
      - explanation/reading-results.md
      - explanation/following-a-step.md
      - explanation/misleading-models.md
      - explanation/fast-path.md
      - explanation/architecture.md
  - Papers:
      - papers/equivariant-architectures.md
      - papers/soft-equivariance.md
      - papers/lotos.md
      - papers/adveoap.md
      - papers/holder-validation.md
  - Reference:
      - Callbacks:
          - All callbacks: reference/callbacks.md
          - callbacks/AdversarialTraining.md
          - callbacks/FastAdversarialTraining.md
          - callbacks/TRADES.md
          - callbacks/AWP.md
          - callbacks/RobustnessMonitor.md
          - callbacks/SoftEquivariance.md
          - callbacks/SpectralClip.md
          - callbacks/LOTOS.md
          - callbacks/AdvEOAP.md
          - callbacks/ADP.md
          - callbacks/DVERGE.md
          - callbacks/GAL.md
          - callbacks/IGAT.md
          - callbacks/PDD.md
          - callbacks/TRS.md
          - callbacks/EnsemblePenalty.md
          - reference/ensemble-defences.md
      - reference/your-module.md
      - reference/tasks.md
      - reference/any-metric.md
      - reference/triage.md
      - reference/attacks.md
      - reference/strong-attacks.md
      - reference/minimum-norm.md
      - reference/masking-checks.md
      - reference/geometric.md
      - reference/ensemble-metrics.md
      - reference/corruptions.md
      - reference/clever.md
      - reference/audit.md
      - reference/compare.md
      - reference/weights.md
      - reference/command-line.md
      - reference/devices.md
      - reference/models-and-data.md
      - reference/equivariant-nets.md
      - reference/exact-symmetry.md
      - reference/symmetry.md
      - reference/spectral.md
  - API:
      - lightning_robust: reference/api/index.md
      - attacks: reference/api/attacks.md
      - audit: reference/api/audit.md
      - callbacks: reference/api/callbacks.md
      - cli: reference/api/cli.md
      - corruptions: reference/api/corruptions.md
      - data: reference/api/data.md
      - ensembles: reference/api/ensembles.md
      - geometric: reference/api/geometric.md
      - metrics: reference/api/metrics.md
      - modules: reference/api/modules.md
      - nets: reference/api/nets.md
      - spectral: reference/api/spectral.md
      - symmetry: reference/api/symmetry.md
      - tasks: reference/api/tasks.md
  - Benchmarks: benchmarks.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
