# Build the site with scripts/docs, which first gathers its pages in build/docs.
site_name: wscat-jax
site_description: Semi-supervised adversarial training and AutoAttack in JAX
docs_dir: build/docs
site_dir: site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: wscat_jax/data/digits.md

nav:
  - Home: README.md
  - Tutorials:
      - WSCAT in your own JAX loop: docs/tutorials/own-loop.ipynb
      - From photographs to a robust model: docs/tutorials/photographs.md
      - Measure a model that you have: docs/tutorials/measure-a-model.md
  - Manual:
      - docs/data.md
      - docs/existing-model.md
      - docs/configuration.md
      - docs/workdir.md
      - docs/evaluation.md
      - docs/experiments.md
      - docs/library.md
      - docs/extending.md
      - docs/method.md
  - API reference:
      - docs/api/wscat_jax.md
      - docs/api/objectives.md
      - docs/api/losses.md
      - docs/api/attacks.md
      - docs/api/models.md
      - docs/api/methods.md
  - Results: docs/results.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    primary: blue grey

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These anchors are the same as GitHub's, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: public
            heading_level: 2
            members_order: __all__
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
