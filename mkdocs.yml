site_name: fl_lightning
site_description: Federated learning on PyTorch Lightning
site_dir: build/site
use_directory_urls: false  # so that the pages open from disk
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: /_site/
watch: [README.md]
hooks: [docs/_site/home.py]

extra_css: [site.css]

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Overview: index.md
  - Guides:
      - guides/start.md
      - guides/your-project.md
      - guides/sweep-and-compare.md
      - guides/write-a-method.md
      - guides/privacy.md
      - guides/deploy.md
  - Methods: methods.md
  - Results: results.md
  - Reference:
      - Contents: reference/index.md
      - Arguments:
          - api/commands.md
          - api/trainer.md
          - api/methods.md
          - api/method.md
          - api/client.md
          - api/server.md
          - api/data.md
          - api/callbacks.md
          - api/tools.md
      - An experiment:
          - reference/terms.md
          - reference/settings.md
          - reference/data.md
          - reference/modules.md
          - reference/clients.md
          - reference/outputs.md
          - reference/sweeps.md
      - Running it:
          - reference/devices.md
          - reference/resume.md
          - reference/speed.md
      - Methods:
          - reference/stacking.md
          - reference/fedegg.md
          - reference/fedcl.md
          - reference/afl.md
          - reference/clock.md
          - reference/robustness-and-compression.md
      - Privacy and real sites:
          - reference/privacy.md
          - reference/secure-aggregation.md
          - reference/deployment.md
          - reference/trust.md
      - reference/callbacks.md
      - reference/architecture.md
