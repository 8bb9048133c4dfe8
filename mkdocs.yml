site_name: Burnish
site_description: Tensors and deep learning for Python, with a compiling Rust core
site_dir: build/site
# So the pages also open straight from that folder. Only searching needs `mkdocs serve`.
use_directory_urls: false
hooks: [docs/hooks/pages.py]
exclude_docs: /hooks/
not_in_nav: /source/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, NOTICES.md, SECURITY.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The default fonts would come from another site.
  font: false
  icon:
    logo: material/cube-outline
  palette:
    primary: deep orange
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
extra_css: [site.css]

plugins:
  - search:
      # So that `bn.nn.Linear` and `Tensor.sum` are found by their last parts.
      separator: '[\s\-,.()]+'

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc:
      permalink: true

# docs/hooks/pages.py adds the pages that are not in docs/, and fills in the reference.
nav:
  - Guide:
      - Burnish: index.md
      - Start:
          - Installing: setup.md
          - Getting started: getting-started.md
          - From NumPy, PyTorch or JAX: differences.md
          - Devices: devices.md
      - Arrays and transforms:
          - Tensors: tensors.md
          - Gradients: gradients.md
          - Compiling: jit.md
          - Transforms: transforms.md
      - Training:
          - Models: models.md
          - Layers and losses: layers.md
          - Optimizers: optimizers.md
          - Data: data.md
          - Training: training.md
          - Files: files.md
          - Several machines: distributed.md
          - Performance: performance.md
      - Pretrained models:
          - Loading and fine-tuning: pretrained.md
          - Generating text: generation.md
          - Quantization and GGUF: quantization.md
      - Shipping:
          - Exporting: exporting.md
          - ONNX: onnx.md
          - Serving: serving.md
          - OpenAI's API: openai-api.md
          - Deploying: deployment.md
          - C API: c-api.md
          - Mobile apps: mobile.md
          - The program file: program-format.md
  - Reference: []
  - Project:
      - Changelog: changelog.md
      - Security: security.md
      - Notices: notices.md
      - Contributing: contributing.md
      - Architecture: architecture.md
