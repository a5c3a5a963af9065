site_name: fl_lightning
site_description: Federated learning on PyTorch Lightning
site_dir: build/site
use_directory_urls: false  # so that the pages open from disk
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: /_site/
watch: [README.md, fl_lightning, fl_common, callbacks]
hooks: [docs/_site/home.py]

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., callbacks]
          options:
            allow_inspection: false  # read the source; never import it
            preload_modules: [fl_common]  # UserError is defined there
            extensions: [docs/_site/comments.py]
            members: false  # a page names the members that are public
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_signature_annotations: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # as in "lam, tau: ..."
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - terms.md
  - Guides:
      - running.md
      - projects.md
      - data.md
      - comparing.md
      - trainer.md
      - modules.md
      - clients.md
      - writing-a-method.md
      - clock.md
      - large-models.md
      - long-runs.md
      - machines.md
      - deploy.md
      - trust.md
      - shared-runs.md
      - callbacks.md
  - Methods:
      - All methods: methods.md
      - fedegg.md
      - fedcl.md
      - afl.md
      - refit.md
      - personalisation.md
      - privacy.md
      - robustness.md
      - compression.md
  - Results:
      - reproduced.md
      - speed.md
  - Reference:
      - Python:
          - api/trainer.md
          - api/method.md
          - api/client.md
          - api/server.md
          - api/methods.md
          - api/data.md
          - api/callbacks.md
          - api/tools.md
      - Files and rules:
          - reference/outputs.md
          - reference/data-formats.md
          - reference/module-rules.md
          - reference/sweeps.md
          - reference/compare.md
          - reference/guiding-data.md
          - reference/fedegg-presets.md
      - reference/performance.md
      - architecture.md
