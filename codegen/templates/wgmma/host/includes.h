{% include "abi.h" %}

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <string>

namespace {

{% for part in ("common/arguments.h", "wgmma/parameters.h") %}
{% include part %}

{% endfor %}
{% for part in ("driver", "tensor_maps", "product") %}
{% include "wgmma/host/" ~ part ~ ".h" %}

{% endfor %}
}  // namespace
