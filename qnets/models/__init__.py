from qnets.models.networks import *
