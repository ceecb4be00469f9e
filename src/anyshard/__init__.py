from anyshard.quant import *
