# The manual's site, which Zensical builds. `make docs` copies the pages to build/pages in the repository's own layout,
# so that every link is the same on the site as on GitHub.
site_name: eraselab
site_description: A benchmark for concept erasure in text-to-image diffusion models
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that the site opens from a folder, with no server

theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # GitHub's anchors

nav:
  - Home: README.md
  - Start:
      - docs/README.md
      - docs/quickstart.md
      - docs/tutorial.md
      - docs/glossary.md
      - docs/limits.md
  - Run a benchmark:
      - docs/suites.md
      - docs/models.md
      - docs/families.md
      - docs/prompt-files.md
      - docs/tuning.md
      - docs/sampling.md
      - docs/cluster.md
      - docs/sensitive.md
      - docs/python.md
  - Use the results:
      - docs/leaderboards.md
      - docs/paper.md
      - docs/published.md
      - docs/gate.md
  - Add your own:
      - docs/plugins.md
      - docs/add-method.md
      - docs/add-attack.md
      - docs/add-judge.md
      - docs/add-suite.md
      - docs/methods/checkpoint.md
      - docs/image-folders.md
  - Results:
      - docs/ranking.md
      - docs/results.md
      - docs/depth.md
      - docs/performance.md
  - What is built in:
      - Methods:
          - docs/methods/README.md
          - docs/methods/closed-form.md
          - docs/methods/esd.md
          - docs/methods/ace.md
          - docs/methods/fade.md
          - docs/methods/gem.md
          - docs/methods/training-free.md
          - docs/methods/robust.md
          - docs/methods/baselines.md
          - docs/methods/forget.md
          - docs/methods/authors.md
      - docs/attacks.md
      - docs/judges.md
      - docs/metrics.md
      - docs/sandbox.md
      - docs/binder.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/suites.md
      - docs/reference/built-ins.md
      - docs/files.md
  - Project:
      - CONTRIBUTING.md
      - docs/development.md
      - CHANGELOG.md
