// The whole C++ API. The rules that every operator keeps are in tensor.h.
#pragma once

#include "rabbet/bits.h"
#include "rabbet/foreach.h"
#include "rabbet/mhc.h"
#include "rabbet/multi_tensor_apply.h"
#include "rabbet/multigrid.h"
#include "rabbet/optim.h"
#include "rabbet/quant.h"
#include "rabbet/runtime.h"
#include "rabbet/search.h"
#include "rabbet/sparse.h"
#include "rabbet/sparse_algebra.h"
#include "rabbet/tensor.h"
