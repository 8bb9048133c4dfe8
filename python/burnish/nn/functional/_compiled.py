"""The names in `nn.functional` that the core defines. `make stubs` writes this."""

# isort: skip_file
from burnish._core import avg_pool1d as avg_pool1d
from burnish._core import avg_pool2d as avg_pool2d
from burnish._core import avg_pool3d as avg_pool3d
from burnish._core import conv1d as conv1d
from burnish._core import conv2d as conv2d
from burnish._core import conv3d as conv3d
from burnish._core import conv_transpose1d as conv_transpose1d
from burnish._core import conv_transpose2d as conv_transpose2d
from burnish._core import conv_transpose3d as conv_transpose3d
from burnish._core import cross_entropy as cross_entropy
from burnish._core import linear as linear
from burnish._core import log_softmax as log_softmax
from burnish._core import max_pool1d as max_pool1d
from burnish._core import max_pool2d as max_pool2d
from burnish._core import max_pool3d as max_pool3d
from burnish._core import mse_loss as mse_loss
from burnish._core import softmax as softmax
