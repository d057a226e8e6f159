"""Manifold-constrained hyper-connections (mHC): batched Sinkhorn, and the layer around it.

A token has n streams (1 to 8) of width C. `x` is [..., n, C], and `f` (a sublayer's output) and `u`
(its input) are [..., C], all of one float dtype. The gates `pre` and `post` [..., n] and `mix`
[..., n, n] are float32, or float64 for float64 streams; sums are formed in that type.

```
m     = (weight @ flatten(x)) * rsqrt(mean(x**2) + norm_eps)
pre   = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
post  = 2 * sigmoid(scale[1] * m[n:2n] + bias[n:2n])
mix   = sinkhorn((scale[2] * m[2n:] + bias[2n:]).reshape(n, n), iters, eps)
u     = sum_j pre[j] * x[j]
x'[k] = post[k] * f + sum_j mix[j, k] * x[j]
```

With PyTorch, every function has a gradient for each of its arrays.
"""

from rabbet._core.publish import publish as _publish
from rabbet.mhc._layer import *
from rabbet.mhc._sinkhorn import *

_publish(globals())
